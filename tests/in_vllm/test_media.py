"""An image is part of the key from its position on."""

import numpy as np
import pytest
from PIL import Image
from support import engines, models, vllm_models
from support.stores import contents

TEXT = models.random_ids(600).tolist()


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    vllm_models.do_without_torchvision()
    return vllm_models.save_llava(tmp_path_factory.mktemp("llava"))


def ask(vllm, seed, at=300):
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8))
    ids = [*TEXT[:at], vllm_models.IMAGE_TOKEN, *TEXT[at:]]
    return vllm.run(ids, media={"image": image})


def test_the_same_image_hits_and_another_hits_only_the_text_before_it(llava, tmp_path):
    with engines.engine(llava, None) as vllm:
        expected = [ask(vllm, 0), ask(vllm, 1), ask(vllm, 0, 254)]
    with engines.engine(llava, tmp_path) as vllm:
        assert (ask(vllm, 0), vllm.loaded) == (expected[0], 0)
    with engines.engine(llava, tmp_path) as vllm:
        assert (ask(vllm, 0), vllm.loaded) == (expected[0], 615)
        assert (ask(vllm, 1), vllm.loaded) == (expected[1], 288)
        vllm.run(TEXT)
        assert vllm.loaded == 288
        ask(vllm, 0, 254)
        # The first entry has only two of the image's tokens, which do not tell it from every other.
        ask_again = [*TEXT[:254], vllm_models.IMAGE_TOKEN, *TEXT[:100]]
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
        vllm.run(ask_again, media={"image": image})
        assert vllm.loaded == 254
        assert (ask(vllm, 0, 254), vllm.loaded) == (expected[2], 615)


def test_images_that_vllm_only_numbers_bypass_the_store(llava, tmp_path):
    with engines.engine(llava, tmp_path, {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}) as vllm:
        ask(vllm, 0)
        assert not contents(tmp_path) and vllm.counts["bypassed_requests:unnamed_media"] == 1
