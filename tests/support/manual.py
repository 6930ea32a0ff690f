"""Reading the examples out of the manual. One that is marked to be skipped is a fragment."""

import re


def blocks(page, language, *, skipped=True):
    found = re.findall(rf"^(<!-- skip: next -->\n+)?```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    return [code for skip, code in found if skipped or not skip]
