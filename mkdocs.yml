site_name: cpfast
site_description: Fast conformal bands for neural-operator rollouts
site_dir: build/site
strict: true
# So that the built manual also opens from disk.
use_directory_urls: false
exclude_docs: "*.py"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true
            inherited_members: true
            docstring_options: {returns_multiple_items: false}
            show_source: false
            show_bases: false
            show_overloads: false
            separate_signature: true
            members_order: source
            filters: ["!^_", "^__(call|getitem)__$"]
            docstring_section_style: list

nav:
  - Start here: index.md
  - tutorial.md
  - Guides:
      - guides/bands.md
      - guides/real-samples.md
      - guides/narrower-bands.md
      - guides/evaluating.md
      - guides/decisions.md
      - guides/regions.md
      - guides/trust.md
      - guides/drift.md
      - guides/meshes.md
      - guides/ensembles.md
      - guides/strata-and-fields.md
      - guides/forecasts.md
      - guides/models.md
      - guides/data.md
      - guides/named-arrays.md
      - guides/streaming.md
      - guides/command-line.md
      - guides/archives.md
      - guides/metrics.md
      - guides/study.md
  - Explanations:
      - explanations/guarantees.md
      - explanations/comparison.md
      - explanations/fast-rollouts.md
      - benchmarks.md
      - results.md
      - explanations/architecture.md
      - cuda.md
  - Reference:
      - reference/api.md
      - reference/combinations.md
      - reference/formats.md
