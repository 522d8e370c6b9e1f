"""Meeting the calls that an unmodified model makes: `audit` judges them, and `patch` takes them over."""
