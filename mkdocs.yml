site_name: treeopt
theme: readthedocs
nav:
  - Installing: index.md
  - Guide: guide.md
  - Constraints: constraints.md
  - Profits, choices and engineered features: expressions.md
  - Tolerances and windows: tolerances.md
  - Exploring: exploring.md
  - One budget over many rows: allocate.md
  - Counterfactuals and robustness: counterfactuals.md
  - Fairness and monotonicity: verification.md
  - Supported models: models.md
  - Solvers: solvers.md
  - Embedding: embedding.md
  - Optimal trees: optimal-trees.md
  - Performance: performance.md
  - Timings of Mišić's model: benchmarks/formulation.md
  - Timings of products and derived features: benchmarks/nonlinear.md
  - Timings of allocate: benchmarks/allocate.md
  - Timings of embed: benchmarks/embedding.md
  - Optimal trees' accuracy and time: benchmarks/optimal-trees.md
  - Timings of counterfactuals: benchmarks/counterfactuals.md
  - Timings of sensitivity and monotonicity: benchmarks/verification.md
  - Timings of CatBoost's categories: benchmarks/catboost.md
  - Model size: size-study.md
  - Numerics: numerics.md
  - Reference: reference.md
  - The search: search.md
  - Architecture: architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            heading_level: 3
            inherited_members: true
            show_root_heading: true
            show_source: false
