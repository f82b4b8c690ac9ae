site_name: jaxq
strict: true
use_directory_urls: false # so that site/index.html opens without a server
theme: { name: readthedocs, highlightjs: false }
hooks: [docs/hooks.py]
validation: { anchors: warn, unrecognized_links: warn }
extra_css: [style.css]
markdown_extensions:
  - pymdownx.highlight: { noclasses: true } # The theme has no colours of its own for code.
  - pymdownx.superfences
plugins:
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            group_by_category: false
            show_bases: false
            show_root_heading: true
            show_root_members_full_path: true
            show_labels: false
            show_source: false
