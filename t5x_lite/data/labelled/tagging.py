from t5x_lite.data.labelled.tag_windows import TagWindows as Tagging  # noqa: F401
