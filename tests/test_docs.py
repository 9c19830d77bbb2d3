"""The docs' links lead somewhere, and their tables name every setting."""

import re
from pathlib import Path

import overlap
from overlap.config import Config

ROOT = Path(__file__).parents[1]


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            names = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in names, (page.name, file, anchor)


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    for section, keys in Config().model_dump().items():
        text = page.split(f"## {section}\n")[1].split("\n## ")[0]
        assert [key for key in keys if f"`{key}`" not in text] == []


def test_the_api_page_lists_what_is_public_and_all_of_it_has_a_docstring():
    page = (ROOT / "docs/api.md").read_text().split("## What is public")[1]
    listed = {
        owner: re.findall(r"`(\w+)`", rest)
        for owner, rest in re.findall(r"^\| `(.+?)` \|(.*)", page, re.M)
    }
    assert sorted(listed["overlap"]) == sorted(overlap.__all__)
    assert sorted(listed["overlap.deep_ep"]) == sorted(overlap.deep_ep.__all__)
    with overlap.Runtime(device="cpu") as runtime:
        moe = overlap.MoE(8, 8, 4, 2, runtime)
        names = {"overlap": overlap, "runtime": runtime, "moe": moe}
        for owner, members in listed.items():
            owner = eval(owner, names)
            for name in members:
                value, declared = getattr(owner, name), getattr(type(owner), name, None)
                assert not callable(value) or value.__doc__, name
                assert not isinstance(declared, property) or declared.__doc__, name
        assert {n for n in dir(runtime) if n[0] != "_"} == {*listed["runtime"], "engine"}
