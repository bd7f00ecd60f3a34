from t5x_lite.objectives.source_and_target import decoder_start  # noqa: F401
