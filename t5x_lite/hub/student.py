"""A run that had a teacher, as a MODEL: the student alone, as if it had trained on its task without one."""

from t5x_lite.hub.run_model import RunModel

TEACHER = "teacher"  # begins the name of every weight that only serves the teaching


class Student(RunModel):
    def __init__(self, reference: str) -> None:
        super().__init__(reference)
        self.config = self.config | {"objective": self.config["objective"]["task"]}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in super().shapes.items() if not name.startswith(TEACHER)}


def open_run(reference: str) -> RunModel:
    run = RunModel(reference)
    return Student(reference) if "teacher_config" in run.config["objective"] else run
