// The whole C++ interface.
#pragma once

#include "blockscale/convert.hpp"
#include "blockscale/device.hpp"
#include "blockscale/gemm.hpp"
#include "blockscale/moe.hpp"
#include "blockscale/prepare.hpp"
#include "blockscale/quantize.hpp"
#include "blockscale/types.hpp"
