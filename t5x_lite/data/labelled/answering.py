from t5x_lite.data.labelled.answer_windows import AnswerWindows as Answering  # noqa: F401
