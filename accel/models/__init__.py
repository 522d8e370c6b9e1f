"""Tools for an unmodified model: `compare` judges its modules, `audit` its calls, and `patch` takes those over."""
