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
  - A model on a grid:
      - guides/forecasts.md
      - guides/models.md
      - guides/bands.md
      - guides/real-samples.md
      - guides/narrower-bands.md
      - guides/evaluating.md
      - guides/decisions.md
      - guides/regions.md
      - guides/trust.md
      - guides/metrics.md
      - guides/study.md
  - An archive of forecasts:
      - guides/archives.md
      - guides/command-line.md
      - guides/data.md
      - guides/named-arrays.md
      - guides/ensembles.md
      - guides/strata-and-fields.md
      - guides/streaming.md
      - guides/drift.md
  - Meshes:
      - guides/meshes.md
      - guides/mesh-models.md
      - guides/mesh-files.md
  - Reference:
      - explanations/guarantees.md
      - reference/api.md
      - reference/combinations.md
      - reference/formats.md
      - gpu.md
      - explanations/comparison.md
  - Figures:
      - benchmarks.md
      - figures/widths.md
      - figures/records.md
      - results.md
  - For contributors:
      - contributing/architecture.md
      - contributing/fast-rollouts.md
      - contributing/cuda.md
