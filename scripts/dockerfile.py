"""Write Dockerfiles/Dockerfile again, after a change to templates/image/."""

from pathlib import Path

from envbuilder.image.render import dockerfile
from envbuilder.support.files import write_text

if __name__ == "__main__":
    write_text(Path(__file__).parents[1] / "Dockerfiles/Dockerfile", dockerfile())
