"""The committed Dockerfiles/, one for each row. `python -m envbuilder.image.dockerfiles` writes them again."""

from envbuilder.image.render import dockerfile
from envbuilder.matrix import load_matrix
from envbuilder.support.files import write_text
from envbuilder.support.paths import templates_dir

SUFFIX = ".Dockerfile"
FOLDER = templates_dir().parent / "Dockerfiles"


def expected() -> dict[str, str]:
    return {f"{row.id}{SUFFIX}": dockerfile(row) for row in load_matrix().rows()}


def main() -> None:
    texts = expected()
    for path in FOLDER.glob(f"*{SUFFIX}"):
        if path.name not in texts:
            path.unlink()
    for name, text in texts.items():
        write_text(FOLDER / name, text)
    print(f"Wrote {len(texts)} files in {FOLDER}")


if __name__ == "__main__":
    main()
