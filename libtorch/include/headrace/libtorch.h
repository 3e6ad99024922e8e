// Everything public in the adapter for LibTorch, and the engine below it.
#pragma once

#include "headrace/headrace.h"
#include "headrace/libtorch/checkpoints.h"
#include "headrace/libtorch/hooks.h"
#include "headrace/libtorch/regions.h"
#include "headrace/libtorch/streaming.h"
#include "headrace/libtorch/training.h"
