# The hooks use the project's own environment, which `make lint` makes, so they agree with CI.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, language: system, types_or: [python, pyi], entry: .venv/bin/ruff check --fix }
      - { id: format, name: format, language: system, types_or: [python, pyi], entry: .venv/bin/ruff format }
      - { id: mypy, name: mypy, language: system, types: [python], pass_filenames: false, entry: .venv/bin/mypy }
      - { id: layers, name: layers, language: system, types: [python], pass_filenames: false, entry: .venv/bin/lint-imports }
