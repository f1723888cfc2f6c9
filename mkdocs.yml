site_name: dro-transformer
site_description: Exact search and Wasserstein-robust training for small Transformers
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Home: index.md
  - tutorial.md
  - choosing.md
  - How to:
      - own-data.md
      - shifts.md
      - models.md
      - robust.md
      - floor.md
      - certificates.md
      - large-searches.md
      - ecct.md
  - Reference:
      - commands.md
      - tasks.md
      - reference.md
      - glossary.md
      - limits.md
      - formats.md
      - architecture.md
  - Theory:
      - theory/control.md
      - theory/robust.md
      - theory/quadratic.md
      - theory/tokenwise.md
      - theory/floor.md
      - theory/guarantees.md
      - theory/ecct.md
  - Results:
      - results/index.md
      - results/certified.md
      - results/peers.md
      - results/comparison.md
      - results/search.md
      - results/robust.md
      - results/certificates.md
      - results/fit.md
      - results/ecct.md
