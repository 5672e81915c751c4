import pytest
from ranks import Pool


@pytest.fixture(scope="package")
def ranks(tmp_path_factory, kernel_cache):
    pool = Pool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()
