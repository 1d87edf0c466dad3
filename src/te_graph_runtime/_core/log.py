"""The library's logger: captures and each new fallback at INFO, repeated fallbacks at DEBUG."""

import logging

logger = logging.getLogger("te_graph_runtime")
