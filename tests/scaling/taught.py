from t5x_lite.config.validate import to_tree
from tests.runs import small


def taught(objective, teacher_layers):
    """`small()` under a teacher that is described, and never opened."""
    teacher = to_tree(small(model__num_layers=teacher_layers).fitted_to(512))
    described = {name: teacher[name] for name in ("model", "objective")}
    return small(
        objective__name=objective,
        objective__teacher="teacher",
        objective__teacher_config=described | {"reference": "teacher", "tokenizer": "tokenizer"},
    )
