#include "link/verbs/device.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/thread.h"
#include "link/verbs/device_cache.h"
#include "link/verbs/port.h"

namespace allrail {
namespace {

// A driver that cannot detach an open context, such as Soft-RoCE, raises no event on removal. It
// deletes the device's sysfs entry and then waits for the context to be closed.
constexpr Duration kRemovalCheckInterval = 100ms;

// Another device may reuse the path, but not the inode.
std::optional<ino_t> find_sysfs_inode(const ibv_context& context) {
  struct stat status{};
  if (::stat(context.device->dev_path, &status) != 0) return std::nullopt;
  return status.st_ino;
}

}  // namespace

std::shared_ptr<VerbsDevice> VerbsDeviceCache::open_device(const std::string& name) {
  return devices_.get_or_create(
      name, [&] { return std::make_shared<VerbsDevice>(name); },
      [](const VerbsDevice& device) { return !device.is_removed(); });
}

Registration::Registration(std::shared_ptr<VerbsDevice> device, MemorySpan span,
                           ProtectionDomain domain, unsigned access)
    : device_(std::move(device)),
      identity_(device_),
      span_(std::move(span)),
      mr_(span_.memory->is_dma_buf()
              ? device_->create_dma_buf_mr(span_, domain, access)
              : device_->create_mr({span_.data(), span_.size}, domain, access)),
      lkey_(mr_->lkey),
      rkey_(mr_->rkey) {}

VerbsDevice::FaultListener::FaultListener(VerbsDevice& device, uint8_t port)
    : device_(device), port_(port) {
  const std::scoped_lock lock(device_.mutex_);
  device_.listeners_.push_back(this);
  if (device_.is_removed()) record_event(IBV_EVENT_DEVICE_FATAL);
}

VerbsDevice::FaultListener::~FaultListener() {
  const std::scoped_lock lock(device_.mutex_);
  std::erase(device_.listeners_, this);
}

void VerbsDevice::FaultListener::record_event(ibv_event_type event) {
  int expected = kNoEvent;
  event_.compare_exchange_strong(expected, event);
}

std::string VerbsDevice::FaultListener::describe_fault() const {
  const auto event = static_cast<ibv_event_type>(event_.load());
  if (device_.is_removed())
    return concat("the device ", device_.name_, " was removed or had a fatal error");
  if (event == IBV_EVENT_PORT_ERR)
    return concat("port ", int{port_}, " of ", device_.name_, " went down");
  return concat(device_.name_, " reported the event '", get_verbs().ibv_event_type_str_(event),
                "'");
}

VerbsDevice::VerbsDevice(std::string name)
    : name_(std::move(name)),
      context_(open_context(name_)),
      sysfs_inode_(find_sysfs_inode(*context_)),
      stop_event_(check_syscall(::eventfd(0, EFD_CLOEXEC), "eventfd")) {
  // If the device was removed before its inode was read, the event thread would never notice.
  if (const auto names = list_verbs_devices();
      !sysfs_inode_ && std::ranges::find(names, name_) == names.end())
    throw_errno("ibv_open_device", ENODEV);
  for (VerbsHandle<ibv_pd>& pd : pds_)
    pd = make_verbs_handle(get_verbs().ibv_alloc_pd_(get_context()), "ibv_alloc_pd");
  check_syscall(::fcntl(context_->async_fd, F_SETFL, O_NONBLOCK), "fcntl");
  event_thread_ = std::thread(&VerbsDevice::run_event_loop, this);
}

VerbsDevice::~VerbsDevice() {
  if (event_thread_.get_id() == std::this_thread::get_id()) {
    event_thread_.detach();
  } else {
    ::eventfd_write(stop_event_.get(), 1);
    event_thread_.join();
  }
}

std::shared_ptr<Registration> VerbsDevice::register_memory(const MemorySpan& span,
                                                           ProtectionDomain domain,
                                                           unsigned access) {
  if (is_removed()) throw_errno("ibv_reg_mr", ENODEV);
  // A registration keeps its memory alive, so an equal address means the same pages.
  return registrations_.get_or_create({span.data(), span.size, domain, access}, [&] {
    return std::make_shared<Registration>(shared_from_this(), span, domain, access);
  });
}

// Unlike ibv_reg_mr, ibv_reg_mr_iova2 drops IBV_ACCESS_RELAXED_ORDERING if the kernel lacks it.
// Work requests name it by the addresses of the CPU's mapping, like any other memory.
VerbsHandle<ibv_mr> VerbsDevice::create_dma_buf_mr(const MemorySpan& span, ProtectionDomain domain,
                                                   unsigned access) const {
  return make_verbs_handle(
      get_verbs().ibv_reg_dmabuf_mr_(get_pd(domain), span.offset, span.size,
                                     reinterpret_cast<uintptr_t>(span.data()),
                                     span.memory->get_fd(), static_cast<int>(access)),
      "ibv_reg_dmabuf_mr");
}

VerbsHandle<ibv_mr> VerbsDevice::create_mr(std::span<std::byte> bytes, ProtectionDomain domain,
                                           unsigned access) const {
  if (is_removed()) throw_errno("ibv_reg_mr", ENODEV);
  return make_verbs_handle(
      get_verbs().ibv_reg_mr_iova2_(get_pd(domain), bytes.data(), bytes.size(),
                                    reinterpret_cast<uintptr_t>(bytes.data()), access),
      "ibv_reg_mr");
}

void VerbsDevice::run_event_loop() {
  init_background_thread("allrail-verbs");
  do {
    std::array<pollfd, 2> events{{{stop_event_.get(), POLLIN, 0}, {context_->async_fd, POLLIN, 0}}};
    wait_for_events(events, kRemovalCheckInterval);
    if (events[0].revents != 0) return;
  } while (read_events() && (!sysfs_inode_ || find_sysfs_inode(*context_) == sysfs_inode_));
  is_removed_ = true;
  notify_listeners(IBV_EVENT_DEVICE_FATAL, std::nullopt);
  // The last iteration may destroy this device.
  for (const std::shared_ptr<Registration>& registration : registrations_.get_values()) {
    registration->mr_.reset();
    registration->device_.reset();
  }
}

bool VerbsDevice::read_events() {
  ibv_async_event event{};
  while (get_verbs().ibv_get_async_event_(get_context(), &event) == 0) {
    switch (event.event_type) {
      case IBV_EVENT_PORT_ERR: notify_listeners(event.event_type, event.element.port_num); break;
      case IBV_EVENT_QP_FATAL:
      case IBV_EVENT_QP_REQ_ERR:
      case IBV_EVENT_QP_ACCESS_ERR:
        // ibv_destroy_qp waits until the event is acknowledged, so the listener still exists.
        static_cast<FaultListener*>(event.element.qp->qp_context)->record_event(event.event_type);
        break;
      default: break;
    }
    get_verbs().ibv_ack_async_event_(&event);
    if (event.event_type == IBV_EVENT_DEVICE_FATAL) return false;
  }
  return errno != EIO;
}

void VerbsDevice::notify_listeners(ibv_event_type event, std::optional<int> port) {
  const std::scoped_lock lock(mutex_);
  for (FaultListener* listener : listeners_) {
    if (!port || *port == listener->port_) listener->record_event(event);
  }
}

}  // namespace allrail
