"""Certificates, and the routes to them."""

from dro_transformer.bounds.certificates.assembly import certify
from dro_transformer.bounds.certificates.assumptions import is_training_set
from dro_transformer.bounds.certificates.certificate import Certificate, Route
from dro_transformer.bounds.certificates.hypotheses import training_ball
from dro_transformer.bounds.certificates.targets import describe_range
