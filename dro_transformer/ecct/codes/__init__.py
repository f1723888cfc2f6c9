"""Binary linear codes, their matrices and the channel."""
