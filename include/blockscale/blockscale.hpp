// The whole C++ interface.
#pragma once

#include "blockscale/device.hpp"
#include "blockscale/gemm.hpp"
#include "blockscale/quantize.hpp"
#include "blockscale/types.hpp"
