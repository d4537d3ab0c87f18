// A convolution's weight gradient on box_pipeline.cuh. A slice is one pixel of 64 images, so a tap
// leaves out the pixels at which it lies outside the image.
//
// The gradient's columns are boxes of 64 channels, tap after tap. Taps with more pixels are cut
// into more parts, each with its own block and copy of the result, so that all blocks end together.
#pragma once

#include "box_pipeline.cuh"
#include "window.cuh"

// A block's. Those of a cluster differ only in their outputs.
struct alignas(16) GradientTask {
  int first_output;
  int first_box;
  int part;
  int parts;
  int top;  // this and the rest bound the pixels at which one of its taps lies inside
  int left;
  int width;
  int pixels;
};

// Overwrites its part's copy of the gradient, and with zeros every `parts`th of the other `copies`.
template <class Pipeline, bool kStartsEarly, class W, int kOutputs, int kChannels>
INLINE void batch_tiles_weight_gradient(Block block, int rows, const GradientTask* tasks,
                                        const TensorMap* grad, const TensorMap* image, int copies,
                                        Real* results) {
  using Y = typename W::Y;
  using X = typename W::X;
  constexpr int kChunks = divide_up(kChannels, kBox);
  const GradientTask task = tasks[block.index];
  Pipeline pipeline(grad, image);
  if constexpr (kStartsEarly) {
    follow_previous_kernel();
  }
  const int all_slices = divide_up(rows, kBox) * task.pixels;
  const int slices = max(1, divide_up(all_slices - task.part, task.parts));
  if (Pipeline::is_producer()) {
#pragma unroll 1
    for (int n = 0; n < slices; ++n) {
      const uint32 slice = task.part + n * task.parts;
      // Counted from the batch's end, so that what it lacks lies before the array and is zeros.
      const int first_image = rows - kBox * int(slice / task.pixels + 1);
      const int y = task.top + slice % task.pixels / task.width;
      const int x = task.left + slice % task.pixels % task.width;
      pipeline.load(
          [&](int side) -> Corner {
            return {task.first_output + side * kBox, y * X::kPositions + x, first_image};
          },
          [&](int box) -> Corner {
            const uint32 index = task.first_box + box;
            const int tap = index / kChunks;
            const int down = Y::origin(y) + Y::shift(tap / X::kKernel);
            const int across = X::origin(x) + X::shift(tap % X::kKernel);
            const bool is_inside = tap < W::kTaps && Y::has_source(down) && X::has_source(across);
            return {int(index % kChunks * kBox), is_inside ? W::source_pixel(0, down, across) : -1,
                    first_image};
          });
    }
  }
  if (Pipeline::is_consumer()) {
    float sums[Pipeline::kColumns / 2] = {};
    pipeline.template multiply<true, true>(sums, slices);
    const Rows<Real, W::kTaps * kChannels> gradient{results};
    const int first_output = task.first_output + own_warp() * 16 + lane_row();
#pragma unroll 1
    for (int copy = task.part; copy < copies; copy += task.parts) {
#pragma unroll
      for (int i = 0; i < Pipeline::kColumns / 2; i += 2) {
        const uint32 box = task.first_box + i / 32;
        const int output = first_output + i % 4 / 2 * 8;
        const int channel = box % kChunks * kBox + i % 32 / 4 * 8;
        if (output < kOutputs && box < W::kTaps * kChunks && channel < kChannels) {
          const int column = box / kChunks * kChannels + channel + 2 * lane_column();
          store_pair(gradient.at(copy * kOutputs + output, column), sums[i], sums[i + 1]);
        }
        sums[i] = sums[i + 1] = 0;
      }
    }
  }
  pipeline.close();
}
