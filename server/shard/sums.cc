#include "server/shard/sums.h"

#include "core/status.h"

namespace paramd::server {

absl::StatusOr<std::vector<double>> Sums::Measure(std::span<const std::size_t> pieces,
                                                  kernels::VectorNorm norm,
                                                  const GradientEdits& edits) {
  std::vector<double> partials(pieces.size());
  std::vector<kernels::NormSegment> segments;
  std::vector<std::size_t> places;
  const auto is_plain = [&](kernels::Clamp clamp) {
    return norm.order == 2 && clamp == kernels::Clamp();
  };
  for (std::size_t place = 0; place < pieces.size(); ++place) {
    const Extent whole = memory_.Whole(pieces[place]);
    const kernels::Clamp clamp = ClampOf(EditOf(edits, memory_.pieces()[whole.piece].tensor));
    if (const std::optional<double> known = squares_[whole.piece]; known && is_plain(clamp)) {
      partials[place] = *known;
      continue;
    }
    segments.push_back(
        {memory_.Array(whole, v1::GRADIENT).KernelArgument<float>(), whole.count, clamp});
    places.push_back(place);
  }
  if (segments.empty()) return partials;
  std::vector<double> measured(segments.size());
  const View workspace = memory_.workspace().Slice(0, device_.MeasureWorkspaceBytes(segments));
  const View results = View::OfHost(std::span(measured));
  stream_.Measure(segments, norm, workspace);
  RETURN_IF_ERROR(CopyNow(stream_, results, workspace.Slice(0, results.size())));
  for (std::size_t i = 0; i < places.size(); ++i) {
    partials[places[i]] = measured[i];
    if (is_plain(segments[i].clamp)) squares_[pieces[places[i]]] = measured[i];
  }
  return partials;
}

absl::Status Sums::Seal(std::span<const std::size_t> pieces, const GradientEdits& edits,
                        v1::ShardMessage::Answer& answer) {
  ASSIGN_OR_RETURN(const std::vector<double> raw, Measure(pieces, {}, {}));
  RETURN_IF_ERROR(Rescale(pieces, edits, /*scales=*/false));
  ASSIGN_OR_RETURN(const std::vector<double> clamped, Measure(pieces, {}, {}));
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const double scale = EditOf(edits, memory_.pieces()[pieces[i]].tensor).scale();
    answer.set_raw_squares(answer.raw_squares() + raw[i]);
    answer.set_sum_squares(answer.sum_squares() + clamped[i]);
    answer.set_edited_squares(answer.edited_squares() + (clamped[i] * scale * scale));
  }
  return absl::OkStatus();
}

absl::Status Sums::Edit(std::span<const std::size_t> pieces, const GradientEdits& edits) {
  return Rescale(pieces, edits, /*scales=*/true);
}

absl::Status Sums::Rescale(std::span<const std::size_t> pieces, const GradientEdits& edits,
                           bool scales) {
  std::vector<kernels::RescaleSegment> segments;
  for (const std::size_t piece : pieces) {
    const v1::GradientEdit edit = EditOf(edits, memory_.pieces()[piece].tensor);
    const float scale = scales ? static_cast<float>(edit.scale()) : 1;
    if (scale == 1 && ClampOf(edit) == kernels::Clamp()) continue;
    const Extent whole = memory_.Whole(piece);
    segments.push_back({memory_.Array(whole, v1::GRADIENT).KernelArgument<float>(), whole.count,
                        ClampOf(edit), scale});
    squares_[piece].reset();
  }
  if (!segments.empty()) stream_.Rescale(std::move(segments));
  return stream_.Record().Wait();
}

}  // namespace paramd::server
