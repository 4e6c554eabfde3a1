#include "ops/edges/cuda/attend.cuh"

namespace sidelong::edges {

template void launch_attend<Logit::kGat>(const Attend&, Form, const cuda::Queue&);
template void launch_attend<Logit::kGat>(const AttendBackward&, Form, const cuda::Queue&);

}  // namespace sidelong::edges
