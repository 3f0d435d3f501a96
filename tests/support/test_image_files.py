"""Reading an image from a file, from bytes or from memory."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from advjury.errors import InputError
from advjury.support.image_files import Preprocessing
from tests.image_folders import picture


def test_an_upload_is_read_like_its_file(tmp_path):
    picture(path := tmp_path / "a.png", 0)
    read = Preprocessing(1, 6, 6).read
    for upload in (path.read_bytes(), io.BytesIO(path.read_bytes()), Image.open(path)):
        assert torch.equal(read(upload), read(path))
    with pytest.raises(InputError, match=r"^Cannot read the image: .{,80}$"):
        read(b"secret" * 10_000)
    Image.fromarray(np.full((6, 6), 200, np.int32)).save(tmp_path / "wide.tif")
    with pytest.raises(InputError, match="8 or 16 bits"):
        read(tmp_path / "wide.tif")
