"""The limits on pictures. docs/guides/pictures.md states them."""

import signal

MOST_FILE_BYTES = 64 << 20
MOST_PIXELS = 1 << 26
"""Above a phone's 64 megapixels. A JPEG of up to four times as many is decoded at half its size."""
LONGEST_SIDE = 65_535

# For all the pictures of one prompt.
MOST_FILES_BYTES = 128 << 20
MOST_RESIZED_BYTES = 512 << 20
FETCH_SECONDS = 30
MOST_REDIRECTS = 5

# For the process that decodes them.
CPU_SECONDS = 60
MEMORY_BYTES = 2 << 30
CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE)
"""Its exit statuses."""

TOO_LARGE = f"its file is over the limit of {MOST_FILE_BYTES >> 20} MiB."
TOO_LARGE_TOGETHER = f"with it, the prompt's files are over the limit of {MOST_FILES_BYTES >> 20} MiB."


class PictureError(Exception):
    """What is wrong with a picture, as the end of a sentence. Whoever catches it knows which picture that is."""
