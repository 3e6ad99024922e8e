// Everything public in the engine.
#pragma once

#include "headrace/checkpoint.h"
#include "headrace/checkpoint_files.h"
#include "headrace/checkpoint_reader.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/device_map.h"
#include "headrace/dtype.h"
#include "headrace/error.h"
#include "headrace/file_system.h"
#include "headrace/kernels.h"
#include "headrace/memory.h"
#include "headrace/progress.h"
#include "headrace/residency.h"
#include "headrace/storage.h"
#include "headrace/text.h"
#include "headrace/version.h"
#include "headrace/weight_store.h"
