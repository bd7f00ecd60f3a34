from t5x_lite.objectives.teachers.base import PREFIX  # noqa: F401
