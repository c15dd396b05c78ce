"""Has the API reference read two sections that Keras-style docstrings add to Google's."""

import re

import griffe


class KerasSections(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = obj.docstring.value.replace("Call arguments:", "Other Args: Call arguments")
            # Markdown would take `>>>` for three levels of quotation.
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text)
