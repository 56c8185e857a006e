# `pre-commit install` turns these on. They use the locked tools in .venv, so they cannot disagree with CI.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
      - {id: imports, name: import-linter, entry: .venv/bin/lint-imports, language: system, types: [python], pass_filenames: false}
