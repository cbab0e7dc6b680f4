site_name: treeopt
theme: readthedocs
nav:
  - Installing: index.md
  - Guide: guide.md
  - Jobs:
      - A recipe for a plant: recipe.md
      - Prices under a revenue floor: pricing.md
      - One budget over many stores: allocate.md
      - Advice for every declined applicant: counterfactuals.md
      - A validation report: verification.md
  - Topics:
      - Expressions: expressions.md
      - Constraints: constraints.md
      - Tolerances and windows: tolerances.md
      - Exploring: exploring.md
      - Supported models: models.md
      - Solvers: solvers.md
      - Embedding: embedding.md
      - Optimal trees: optimal-trees.md
      - Numerics: numerics.md
      - Reference: reference.md
  - Benchmarks:
      - Performance: benchmarks/performance.md
      - Model size: benchmarks/size-study.md
      - Near and tolerance: benchmarks/near-and-tolerance.md
      - Many contexts, profiles and fronts: benchmarks/exploring.md
      - Products and derived features: benchmarks/nonlinear.md
      - Shared budgets: benchmarks/allocate.md
      - Counterfactuals: benchmarks/counterfactuals.md
      - Sensitivity and monotonicity: benchmarks/verification.md
      - CatBoost's categories: benchmarks/catboost.md
      - Mišić's model: benchmarks/formulation.md
      - Embedding: benchmarks/embedding.md
      - Optimal trees: benchmarks/optimal-trees.md
  - Internals:
      - The search: search.md
      - Architecture: architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            show_root_heading: true
            show_source: false
