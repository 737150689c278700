/* Marks what the shared library exports. */
#pragma once

#define BLOCKSCALE_EXPORT __attribute__((visibility("default")))
