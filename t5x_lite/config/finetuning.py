from t5x_lite.config.presets import FINETUNE  # noqa: F401
