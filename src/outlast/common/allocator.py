"""The allocator's settings."""

from outlast.common.machine import release_free_memory as release_free_memory
from outlast.common.machine import unmap_large_blocks as unmap_large_blocks
