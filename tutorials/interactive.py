"""What a notebook's reader plays with: sliders, and exercises that check themselves."""

import base64
import inspect
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib.figure import Figure

from attnladder.plots.style import SCREEN_DPI
from attnladder.reference.core.errors import ArgumentError

__all__ = ["exercise", "sliders"]

WIDGET = "application/vnd.jupyter.widget-view+json"


def sliders(draw: Callable[..., Figure], **choices: Sequence[Any]) -> "Sliders":
    """The figure that `draw` returns, with a slider for each argument named in `choices`.

        def draw(block_kv=8): ...
        sliders(draw, block_kv=[1, 2, 4, 8, 16])

    A slider starts at its argument's default, or else at its first choice. Where sliders cannot
    run, as in the book, the picture for those values is shown alone.
    """
    parameters = inspect.signature(draw).parameters
    start = {}
    for name, values in choices.items():
        if name not in parameters or len(values) == 0:
            raise ArgumentError(f"{name} must be an argument of draw, with at least one choice")
        default = parameters[name].default
        start[name] = values[0] if default is inspect.Parameter.empty else default
        if start[name] not in values:
            raise ArgumentError(f"{name} defaults to {default!r}, which is not among its choices")
    return Sliders(draw, choices, start)


class Sliders:
    """Offers a notebook both a live widget and a still picture. It shows the best that it can."""

    def __init__(
        self,
        draw: Callable[..., Figure],
        choices: dict[str, Sequence[Any]],
        start: dict[str, Any],
    ) -> None:
        self._draw, self._choices, self._start = draw, choices, start
        figure = draw(**start)
        self._picture = _png(figure)
        self._width = round(figure.get_figwidth() * SCREEN_DPI)

    def __repr__(self) -> str:
        return f"<Sliders: {_spelled(self._start)}>"

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"text/plain": repr(self), "image/png": base64.b64encode(self._picture).decode()}
        try:
            data[WIDGET] = self.widget()._repr_mimebundle_()[WIDGET]
        except ImportError:
            print("For sliders here: pip install ipywidgets")
        return data, {"image/png": {"width": self._width}, "sliders": _spelled(self._start)}

    def widget(self) -> Any:
        """A column of the sliders, a line for errors, and the picture."""
        import ipywidgets

        picture = ipywidgets.Image(value=self._picture, format="png", width=self._width)
        error = ipywidgets.Label()
        controls = {
            name: ipywidgets.SelectionSlider(
                options=[(str(value), value) for value in values],
                index=list(values).index(self._start[name]),
                description=name,
                continuous_update=False,  # drawing takes longer than a step of the mouse
                style={"description_width": "initial"},
            )
            for name, values in self._choices.items()
        }

        def redraw(_: object) -> None:
            values = {name: control.value for name, control in controls.items()}
            try:
                picture.value = _png(self._draw(**values))
                error.value, picture.layout.visibility = "", "visible"
            except Exception as failure:  # Jupyter would hide it, and leave the old picture up
                error.value = f"{_spelled(values)}: {type(failure).__name__}: {failure}"
                picture.layout.visibility = "hidden"

        for control in controls.values():
            control.observe(redraw, "value")
        return ipywidgets.VBox([*controls.values(), error, picture])


def _png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def _spelled(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


@contextmanager
def exercise(number: int) -> Iterator[None]:
    """Run an exercise's assertions, and say how they went, without stopping the notebook.

        def double(x):
            raise NotImplementedError

        with exercise(1):
            assert double(2) == 4, "twice 2 is 4"

    Any other error is raised as usual, since its traceback is what the reader needs.
    """
    try:
        yield
    except NotImplementedError:
        print(f"Exercise {number}: not tried yet.")
    except AssertionError as failure:
        print(f"Exercise {number}: not right yet. {str(failure).strip()}".strip())
    else:
        print(f"Exercise {number}: right.")
