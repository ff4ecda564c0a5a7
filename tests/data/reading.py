from jaxlm.data.options import DataConfig
from jaxlm.data.read import sources
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.documents import Documents
from jaxlm.util import notices
from jaxlm.util.console import log


def read(path, **options):
    """The texts of a source's scoring split. All that a plan would say of it goes to standard error."""
    config = DataConfig(**options)
    with notices.Notices() as heard:
        source = sources.scoring_split(str(path), split=config.split, encoding=config.encoding)
        documents = Documents.of(source, Columns.of(config, False), config.max_rows)
        texts = ["".join(document.blocks()) for document in documents.read() if not document.is_empty]
    for remark in heard.remarks:
        log.info(remark)
    return texts
