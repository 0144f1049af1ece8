#include "headrace/llm.h"

#include "llm/model.h"
#include "llm/session.h"
#include "runtime/open.h"

namespace headrace {

struct LLM::Impl {
  Impl(const std::filesystem::path& folder, const LLMOptions& options)
      : opened(open_device(options.device, options.threads)),
        adapter(options.lora.empty() ? nullptr : llm::load_adapter(options.lora, llm::read_config(folder))),
        model(*opened.device, folder, options),
        session(model, adapter),
        info(model.info(opened.passed_over)) {}

  OpenedDevice opened;
  std::shared_ptr<const llm::Adapter> adapter;  // before the weights, so that a bad one is refused at once
  llm::Model model;
  llm::Session session;
  LLMInfo info;
};

LLM::LLM(const std::filesystem::path& folder, const LLMOptions& options)
    : impl_(std::make_unique<Impl>(folder, options)) {}
LLM::LLM(LLM&&) noexcept = default;
LLM& LLM::operator=(LLM&&) noexcept = default;
LLM::~LLM() = default;

const LLMInfo& LLM::info() const { return impl_->info; }

Generation LLM::generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  return stream(prompt, options, {});
}

std::vector<Generation> LLM::generate_all(std::span<const std::vector<int32_t>> prompts,
                                          const GenerateOptions& options) {
  return impl_->session.generate_all(prompts, options);
}

Generation LLM::stream(std::span<const int32_t> prompt, const GenerateOptions& options,
                       const std::function<bool(int32_t)>& on_token) {
  return impl_->session.stream(prompt, options, on_token);
}

}  // namespace headrace
