"""Has the API reference read two sections that Keras-style docstrings add to Google's."""

import re

import griffe


class KerasSections(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = obj.docstring.value.replace("Call arguments:", "Other Args: Call arguments")
            # Markdown would take `>>>` for three levels of quotation.
            example = r"(?m)^( *)>>> .*(\n.+)*"
            obj.docstring.value = re.sub(example, r"\1```pycon\n\g<0>\n\1```", text)
