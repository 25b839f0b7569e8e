#include "client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GARBAGE = 0xA5, GUARD_BYTES = 256, MOST_OBJECTS = 512 };
enum { MOST_VALUES = EXPERTS * WIDTH * WIDTH };

moekern_context context;
moekern_error *error;

static unsigned char *blocks[MOST_OBJECTS];
static size_t block_bytes[MOST_OBJECTS];
static moekern_buffer buffers[MOST_OBJECTS];
static moekern_workspace workspaces[MOST_OBJECTS];
static size_t block_count, buffer_count, workspace_count;

static union {
  float f32[MOST_VALUES];
  int i32[MOST_VALUES];
  unsigned short bf16[MOST_VALUES];
  unsigned char bytes[MOST_VALUES];
} staging;

union bits {
  float value;
  unsigned word;
};

void expect(int holds, const char *claim, const char *file, int line) {
  if (!holds) {
    fprintf(stderr, "%s:%d: expected %s\nthe last message: %s\n", file, line, claim,
            error ? error->message : "");
    exit(EXIT_FAILURE);
  }
}

void *guarded(size_t bytes) {
  unsigned char *block = malloc(bytes + GUARD_BYTES);
  EXPECT(block != NULL && block_count < MOST_OBJECTS);
  memset(block, 0, bytes);
  memset(block + bytes, GARBAGE, GUARD_BYTES);
  block_bytes[block_count] = bytes;
  return blocks[block_count++] = block;
}

void *sized(size_t bytes) { return memcpy(guarded(bytes), &bytes, sizeof bytes); }

static void *allocate(size_t bytes) {
  void *data = NULL;
  EXPECT(buffer_count < MOST_OBJECTS);
  WORKS(moekern_buffer_create(context, bytes, &buffers[buffer_count++], &data, error));
  EXPECT(data != NULL && (size_t)data % 256 == 0);
  return data;
}

static size_t element_bytes(int dtype) {
  if (dtype == MOEKERN_DTYPE_I64) {
    return 8;
  }
  if (dtype == MOEKERN_DTYPE_F32 || dtype == MOEKERN_DTYPE_I32) {
    return 4;
  }
  return dtype == MOEKERN_DTYPE_BF16 ? 2 : 1;
}

static size_t element_count(const moekern_tensor *view) {
  size_t count = 1;
  int side;
  for (side = 0; side < view->rank; ++side) {
    count *= view->shape[side];
  }
  EXPECT(count * element_bytes(view->dtype) <= sizeof staging);
  return count;
}

static void stage(int dtype, size_t index, float value) {
  union bits bits;
  bits.value = value;
  if (dtype == MOEKERN_DTYPE_F32) {
    staging.f32[index] = value;
  } else if (dtype == MOEKERN_DTYPE_I32) {
    staging.i32[index] = (int)value;
  } else if (dtype == MOEKERN_DTYPE_BF16) {
    staging.bf16[index] = (unsigned short)(bits.word >> 16);
  } else {
    staging.bytes[index] = (unsigned char)value;
  }
}

static float staged(int dtype, size_t index) {
  union bits bits;
  if (dtype == MOEKERN_DTYPE_BF16) {
    bits.word = (unsigned)staging.bf16[index] << 16;
    return bits.value;
  }
  if (dtype == MOEKERN_DTYPE_F32) {
    return staging.f32[index];
  }
  return dtype == MOEKERN_DTYPE_I32 ? (float)staging.i32[index] : (float)staging.bytes[index];
}

moekern_tensor tensor(int dtype, size_t experts, size_t rows, size_t columns, const float *values) {
  moekern_tensor view;
  size_t count, bytes, i;
  memset(&view, 0, sizeof view);
  view.dtype = dtype;
  if (experts != 0) {
    view.shape[view.rank++] = experts;
  }
  if (rows != 0) {
    view.shape[view.rank++] = rows;
  }
  view.shape[view.rank++] = columns;
  count = element_count(&view);
  bytes = count * element_bytes(dtype);
  memset(&staging, GARBAGE, bytes);
  for (i = 0; values != NULL && i < count; ++i) {
    stage(dtype, i, values[i]);
  }
  view.data = allocate(bytes);
  WORKS(moekern_context_copy(context, view.data, &staging, bytes, NULL, error));
  return view;
}

int holds(moekern_tensor found, const float *expected) {
  const size_t count = element_count(&found), bytes = count * element_bytes(found.dtype);
  const int rounded = found.dtype == MOEKERN_DTYPE_F32 || found.dtype == MOEKERN_DTYPE_BF16;
  size_t i;
  WORKS(moekern_context_copy(context, &staging, found.data, bytes, NULL, error));
  for (i = 0; i < count; ++i) {
    const float value = staged(found.dtype, i), miss = value - expected[i];
    const float allowed = rounded ? expected[i] / 100 : 0;
    if (!(miss * miss <= allowed * allowed)) {
      fprintf(stderr, "element %lu is %g, but must be %g\n", (unsigned long)i, value, expected[i]);
      return 0;
    }
  }
  return 1;
}

moekern_workspace workspace_of(size_t scratch_bytes) {
  moekern_workspace_options *options = NEW(moekern_workspace_options);
  options->scratch = allocate(scratch_bytes);
  options->scratch_bytes = scratch_bytes;
  EXPECT(workspace_count < MOST_OBJECTS);
  WORKS(moekern_workspace_create(context, options, &workspaces[workspace_count], error));
  return workspaces[workspace_count++];
}

void finish(void) {
  unsigned char garbage[GUARD_BYTES];
  size_t i;
  for (i = 0; i < buffer_count; ++i) {
    WORKS(moekern_buffer_destroy(buffers[i], error));
  }
  for (i = 0; i < workspace_count; ++i) {
    WORKS(moekern_workspace_destroy(workspaces[i], error));
  }
  memset(garbage, GARBAGE, sizeof garbage);
  for (i = 0; i < block_count; ++i) {
    EXPECT(memcmp(blocks[i] + block_bytes[i], garbage, sizeof garbage) == 0);
  }
}
