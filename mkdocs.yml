site_name: fedrobust
# The built pages open from disk, and load nothing from other hosts.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/python.md
      - how-to/own-aggregator.md
      - how-to/own-model.md
      - how-to/tasks.md
      - how-to/robustness.md
      - how-to/personalisation.md
      - how-to/privacy.md
      - how-to/long-runs.md
      - how-to/objectives.md
      - how-to/flower.md
      - how-to/clusters.md
      - how-to/minmax.md
  - Reference:
      - reference/command.md
      - reference/api.md
      - reference/aggregators.md
      - reference/metrics.md
      - reference/data.md
      - reference/training.md
      - reference/report.md
  - Background:
      - architecture.md
      - results.md
      - workloads.md
      - experiments.md
      - speed.md

# --strict turns these into errors.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: "#"

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
