"""Figures of plain arrays. Other packages import these files lazily, since they load Matplotlib."""
