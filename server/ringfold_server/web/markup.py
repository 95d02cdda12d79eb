"""Builds HTML and SVG as a tree, so that a user's text can never become markup."""

from xml.etree.ElementTree import Element

from ringfold_protos.text import printable


def tag(name: str, /, *children: Element | str, **attributes: str | float) -> Element:
    """Strings become text. In attribute names, `class_` is class and `a_b` is a-b."""
    element = Element(name)
    for key, value in attributes.items():
        written = printable(value) if isinstance(value, str) else f"{value:.6g}"
        element.set(key.rstrip("_").replace("_", "-"), written)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element
