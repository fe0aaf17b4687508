"""Pictures and videos as phones, cameras and editors save them, through all three readers."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from cosmos_ray.errors import UserError
from cosmos_ray.excerpts import Reel
from cosmos_ray.media import read_image, read_video
from cosmos_ray.video import measure, read_frames


def write(path, picture, space="ITU709", **tags):
    with av.open(str(path), "w") as out:
        stream = out.add_stream("libx264", 24, options={"crf": "1"})
        stream.height, stream.width, _ = picture.shape
        for key, value in ({"colorspace": 1} | tags).items():
            setattr(stream.codec_context, key, value)
        frame = av.VideoFrame.from_ndarray(picture, "rgb24")
        out.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=space)))
        out.mux(stream.encode())
    return path


def first_frame(path):
    """Which generation, training the generator and a reasoner must agree on."""
    part = {"type": "video", "path": str(path)}
    frame = read_frames(str(path), "here").frames[0]
    np.testing.assert_array_equal(frame, next(Reel(part, "here").frames([0])))
    np.testing.assert_allclose(frame.astype(int), read_video(part, "here", 2, 4).frames[0], atol=3)
    return frame


def picture_in(path):
    return read_image({"type": "image", "path": str(path)}, "here")


@pytest.mark.parametrize("matrix", [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0)])
def test_a_mirrored_video_is_not_taken_for_a_turned_one(tmp_path, matrix):
    def stored(a, b, c, d):
        return (np.array([a, b, 0, c, d, 0, 0, 0, 2**14]) * 2**16).astype(">i4").tobytes()

    picture = np.zeros((16, 32, 3), np.uint8)
    picture[:8, :8] = 255
    path = write(tmp_path / "a.mp4", picture)
    before, _, after = path.read_bytes().rpartition(stored(1, 0, 0, 1))  # the track's
    path.write_bytes(before + stored(*matrix) + after)
    # MP4 shows the stored point (x, y) at (a x + c y, b x + d y). These start at the centre.
    expected = np.array([3.5 - 15.5, 3.5 - 7.5]) @ np.reshape(matrix, (2, 2))
    white = first_frame(path)[..., 0] > 128
    found = np.argwhere(white).mean(0) - (np.array(white.shape) - 1) / 2
    assert found[::-1].tolist() == expected.tolist()


def test_a_camcorders_wide_pixels_become_square(tmp_path):
    picture = np.zeros((18, 24, 3), np.uint8)
    path = write(tmp_path / "a.mp4", picture, sample_aspect_ratio=Fraction(4, 3))
    assert first_frame(path).shape == (18, 32, 3)
    assert measure(path.read_bytes(), "here") == (18 * 32, 1)


@pytest.mark.parametrize(("curve", "white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_is_not_washed_out(tmp_path, curve, white):
    def seen(*signal):
        picture = np.full((16, 16, 3), np.round(np.multiply(signal, 255)), np.uint8)
        path = write(tmp_path / "a.mp4", picture, "BT2020", colorspace=9, color_trc=curve)
        return first_frame(path)[8, 8]

    # ITU-R BT.2408: in both curves a grey card is at 38% and 26 nits, and white at 203 nits.
    np.testing.assert_allclose(seen(0.38), 255 * (26 / 203) ** (1 / 2.4), atol=3)
    assert 225 < seen(white).min() < seen(white + 0.1).min()
    if curve == 16:  # BT.709's (150, 90, 40), at gamma 2.4, through BT.2087's matrix and PQ
        wide = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
        light = (wide @ (np.array([150, 90, 40]) / 255) ** 2.4 * 203 / 1e4) ** 0.1593
        signal = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.8438
        np.testing.assert_allclose(seen(*signal), [150, 90, 40], atol=5)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_display_p3_is_converted_and_a_broken_profile_ignored(tmp_path, mode):
    p3 = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    p3 = p3.replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        [at] = struct.unpack_from(">I", p3, p3.index(tag) + 4)
        struct.pack_into(">3i", p3, at + 8, *(round(each * 2**16) for each in xyz))
    red = Image.new("RGB", (2, 2), (234, 51, 35))  # sRGB's, in Display P3
    red = red.quantize() if mode == "P" else red.convert(mode)
    for profile, expected in ((p3, (255, 0, 0)), (p3[:99], (234, 51, 35))):
        red.save(tmp_path / "a.png", icc_profile=bytes(profile))
        np.testing.assert_allclose(
            picture_in(tmp_path / "a.png").getpixel((0, 0)), expected, atol=2
        )


def test_deep_pictures_are_scaled_or_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P5 1 1 65535\n\x80\0")
    assert picture_in(tmp_path / "a.ppm").getpixel((0, 0)) == (128,) * 3
    Image.new("F", (2, 2), 0.5).save(tmp_path / "depth.tif")
    with pytest.raises(UserError, match="32-bit numbers have no white"):
        picture_in(tmp_path / "depth.tif")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC picture. Convert it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_a_file_really_is_is_named(tmp_path, content, cause):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_frames(str(tmp_path / "a.jpg"), "here")
