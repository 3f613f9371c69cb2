#include "qmill/engine.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "base/require.h"
#include "engine/mailbox.h"
#include "engine/pipeline.h"

namespace qmill {
namespace {

/// A new thread's first calls to CUDA are slow, and a GPU does not survive a fork anyway. So there
/// the engine's thread waits this long for more work.
constexpr std::chrono::seconds kGpuLinger{5};

/// A condition variable counts in 64-bit nanoseconds, and returns at once if those overflow.
std::chrono::duration<double> bounded(std::chrono::duration<double> timeout) {
  return std::min<std::chrono::duration<double>>(timeout, std::chrono::years(100));
}

/// Ending a paused request takes a thread, which the system may refuse. The request then stays
/// until the model is freed.
template <class End>
void while_destroying(const End& end) {
  try {
    end();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

/// Passes orders from the clients to the pipeline, and updates back.
///
/// Its thread exists only while there is work, so an idle engine costs nothing and survives a fork.
/// That thread alone touches the pipeline, and never while it holds the mutex: a request's mask,
/// and its destructor, may take locks of the user's.
class Engine::Loop : public std::enable_shared_from_this<Loop> {
 public:
  using MailboxPtr = std::shared_ptr<Mailbox>;

  Loop(const io::Checkpoint& checkpoint, const ModelOptions& options)
      : pipeline_(std::make_unique<engine::Pipeline>(checkpoint, options)),
        info_(pipeline_->info()) {}

  const ModelInfo& info() const { return info_; }

  EngineStats stats() {
    const auto held = lock();
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(orders_.arrivals.size());
    return stats;
  }

  std::vector<RequestId> submit(const MailboxPtr& mailbox, std::vector<Request> requests) {
    const Clock::time_point now = Clock::now();
    for (const Request& request : requests) engine::check_request(request, info_);
    const auto held = lock();
    require<Error>(!closed_, "the model is closed");
    require<DeviceError>(!stats_.failed, failure_);
    wake();
    std::vector<RequestId> ids;
    for (Request& request : requests) {
      const RequestId id = ids.emplace_back(next_id_++);
      open_.emplace(id, Open{mailbox, now});
      mailbox->open.insert(id);
      orders_.arrivals.emplace_back(id, std::move(request));
      if (mailbox->full()) orders_.pauses.emplace_back(id, true);
    }
    return ids;
  }

  /// Without `request`, cancels all of the mailbox's.
  void cancel(Mailbox& mailbox, std::optional<RequestId> request) {
    if (is_orphaned()) return;
    const auto held = lock();
    std::vector<RequestId>& cancelled = orders_.cancellations;
    if (!request) {
      cancelled.insert(cancelled.end(), mailbox.open.begin(), mailbox.open.end());
    } else if (mailbox.open.contains(*request)) {
      cancelled.push_back(*request);
    }
    if (!cancelled.empty()) wake();
  }

  bool busy(const Mailbox& mailbox) {
    const auto held = lock();
    return !mailbox.open.empty() || !mailbox.empty();
  }

  std::vector<Update> receive(Mailbox& mailbox, std::chrono::duration<double> timeout) {
    auto held = lock();
    mailbox.arrived.wait_for(held, bounded(timeout), [&] { return !mailbox.empty(); });
    if (mailbox.full() && !mailbox.open.empty()) {
      order_pauses(mailbox, false);
      wake();
    }
    return mailbox.take();
  }

  void wait_until_idle(std::chrono::duration<double> timeout) {
    if (is_orphaned()) return;
    auto held = lock();
    idle_.wait_for(held, bounded(timeout), [&] { return thread_process_ == 0; });
  }

  void close() {
    std::unique_ptr<engine::Pipeline> unloaded;  // It is freed after the mutex is released.
    if (is_orphaned()) return;
    auto held = lock();
    closed_ = true;
    if (!open_.empty()) wake();
    ordered_.notify_one();
    if (thread_ == std::this_thread::get_id()) return;  // A mask has dropped the last reference.
    idle_.wait(held, [&] { return thread_process_ == 0; });
    unloaded = std::move(pipeline_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// A request whose last update has not been delivered.
  struct Open {
    MailboxPtr mailbox;
    Clock::time_point submitted;
    std::optional<Clock::time_point> first_token{};
    Clock::time_point latest_token{};

    void stamp(Update& update) {
      if (!update.tokens.empty()) {
        latest_token = Clock::now();
        first_token = first_token.value_or(latest_token);
      }
      if (!first_token) return;
      update.prompt_seconds = std::chrono::duration<double>(*first_token - submitted).count();
      update.answer_seconds = std::chrono::duration<double>(latest_token - *first_token).count();
    }
  };

  /// What the clients have asked for since the last step.
  struct Orders {
    std::vector<std::pair<RequestId, Request>> arrivals;
    std::vector<std::pair<RequestId, bool>> pauses;
    std::vector<RequestId> cancellations;

    bool empty() const { return arrivals.empty() && pauses.empty() && cancellations.empty(); }
  };

  /// Whether this process was forked while the thread ran, and so has its state in mid-change. The
  /// thread's reference is never dropped here, so that state is not destroyed either.
  bool is_orphaned() const {
    const pid_t process = thread_process_;
    return process != 0 && process != getpid();
  }

  std::unique_lock<std::mutex> lock() {
    require<Error>(!is_orphaned(),
                   "this process was forked while the model was working: load it again");
    return std::unique_lock(mutex_);
  }

  /// These three need the mutex.
  void wake() {
    ordered_.notify_one();
    if (thread_process_ != 0 || stats_.failed) return;
    std::thread thread([self = shared_from_this()] { self->run(); });
    thread_ = thread.get_id();
    thread_process_ = getpid();
    thread.detach();
  }

  void order_pauses(const Mailbox& mailbox, bool paused) {
    for (const RequestId id : mailbox.open) orders_.pauses.emplace_back(id, paused);
  }

  void deliver(Update update) {
    Open& open = open_.at(update.request);
    open.stamp(update);
    const MailboxPtr mailbox = open.mailbox;
    if (update.finish != Finish::kNone) open_.erase(update.request);
    const bool was_full = mailbox->full();
    if (mailbox->empty()) mailbox->arrived.notify_all();
    mailbox->deliver(std::move(update));
    if (mailbox->full() && !was_full) order_pauses(*mailbox, true);
  }

  void run() {
    try {
      while (turn()) {
      }
    } catch (const std::exception& error) {
      const std::lock_guard held(mutex_);
      stats_.failed = true;
      stats_.running = stats_.waiting = 0;
      failure_ = error.what();
      while (!open_.empty())
        deliver({.request = open_.begin()->first, .finish = Finish::kError, .error = failure_});
      end_thread();
    }
  }

  /// Exchanges updates for orders, and takes a step. False if the thread has ended instead.
  bool turn() {
    engine::Scheduler& scheduler = pipeline_->scheduler();
    std::vector<Update> updates = scheduler.take_updates();
    Orders orders;
    bool closed = false;
    {
      std::unique_lock held(mutex_);
      for (Update& update : updates) deliver(std::move(update));
      stats_ = pipeline_->stats();
      if (info_.device.is_cuda() && !scheduler.has_work()) {
        ordered_.wait_for(held, kGpuLinger, [&] { return closed_ || !orders_.empty(); });
      }
      closed = closed_;
      if (orders_.empty() && !scheduler.has_work() && (!closed || open_.empty())) {
        end_thread();
        return false;
      }
      orders = std::exchange(orders_, {});
    }
    for (auto& [id, request] : orders.arrivals) scheduler.add(id, std::move(request));
    for (const auto& [id, paused] : orders.pauses) scheduler.set_paused(id, paused);
    for (const RequestId id : orders.cancellations) scheduler.cancel(id);
    if (closed) scheduler.cancel_all();
    pipeline_->advance();
    return true;
  }

  void end_thread() {
    thread_ = {};
    thread_process_ = 0;
    idle_.notify_all();
  }

  std::unique_ptr<engine::Pipeline> pipeline_;
  const ModelInfo info_;

  std::mutex mutex_;  ///< Guards all below, and the mailboxes.
  std::thread::id thread_;
  std::atomic<pid_t> thread_process_ = 0;  ///< 0 while there is no thread.
  std::condition_variable idle_;
  std::condition_variable ordered_;
  Orders orders_;
  std::unordered_map<RequestId, Open> open_;
  RequestId next_id_ = 0;
  EngineStats stats_;
  std::string failure_;
  bool closed_ = false;
};

Engine::Engine(const std::filesystem::path& path, const ModelOptions& options)
    : loop_(std::make_shared<Loop>(io::open_checkpoint(path), options)) {}

Engine::~Engine() {
  if (loop_) while_destroying([&] { close(); });
}

const ModelInfo& Engine::info() const { return loop_->info(); }
EngineStats Engine::stats() const { return loop_->stats(); }
Engine::Client Engine::connect(int64_t max_unread) { return {loop_, max_unread}; }
void Engine::wait_until_idle(std::chrono::duration<double> timeout) {
  loop_->wait_until_idle(timeout);
}
void Engine::close() { loop_->close(); }

Engine::Client::Client(std::shared_ptr<Loop> loop, int64_t max_unread)
    : loop_(std::move(loop)), mailbox_(std::make_shared<Mailbox>()) {
  mailbox_->max_unread = max_unread;
}

Engine::Client::~Client() {
  if (loop_) while_destroying([&] { cancel_all(); });
}

std::vector<RequestId> Engine::Client::submit_all(std::vector<Request> requests) {
  return loop_->submit(mailbox_, std::move(requests));
}

RequestId Engine::Client::submit(Request request) {
  std::vector<Request> one;
  one.push_back(std::move(request));
  return submit_all(std::move(one))[0];
}

void Engine::Client::cancel(RequestId request) { loop_->cancel(*mailbox_, request); }
void Engine::Client::cancel_all() { loop_->cancel(*mailbox_, {}); }
bool Engine::Client::busy() const { return loop_->busy(*mailbox_); }

std::vector<Update> Engine::Client::receive(std::chrono::duration<double> timeout) {
  return loop_->receive(*mailbox_, timeout);
}

}  // namespace qmill
