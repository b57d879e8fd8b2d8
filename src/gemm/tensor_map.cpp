#include "gemm/tensor_map.hpp"

#include <bit>

#include "core/launch.cuh"

namespace epifuse::gemm {

CUtensorMap tensor_map(const View& matrix, int box_rows, int box_columns) {
  // Looked up, not linked, so that the library loads where there is no driver.
  static const auto encode = [] {
    void* entry = nullptr;
    cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault),
                "looking up cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  const cuuint64_t size[] = {static_cast<cuuint64_t>(matrix.shape[1]), static_cast<cuuint64_t>(matrix.shape[0])};
  const cuuint64_t pitch = 2 * (matrix.shape[0] > 1 ? matrix.strides[0] : matrix.shape[1]);
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_columns), static_cast<cuuint32_t>(box_rows)}, step[] = {1, 1};
  const auto swizzle = static_cast<CUtensorMapSwizzle>(std::bit_width(box[0] / 16));
  static_assert(CU_TENSOR_MAP_SWIZZLE_32B == 1 && CU_TENSOR_MAP_SWIZZLE_128B == 3);
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, size, &pitch, box, step,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    refuse(Code::device_error, "the driver refused a tensor map, with error %d", static_cast<int>(result));
  return map;
}

}  // namespace epifuse::gemm
