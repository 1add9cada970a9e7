// The kernels' words for atomics, in the dialects that are C++. ATOMIC_SPACE is their namespace.

#define ATOMICS_64
#define ATOMICS_F64
#define ATOMIC(operation, type) ATOMIC_SPACE::operation<type>
#define ATTEMPT(type) ATOMIC_SPACE::Attempt<type>
#define CHANGE(type) ATOMIC_SPACE::Change<type>
#define MODIFY(type, change, place, expression, order) \
  (change) = ATOMIC_SPACE::modify(                     \
      place, [&](type before_) { return (change).before = before_, (type)(expression); }, order)
#define RELAXED ATOMIC_SPACE::Order::relaxed
#define ACQUIRE ATOMIC_SPACE::Order::acquire
#define RELEASE ATOMIC_SPACE::Order::release
#define ACQ_REL ATOMIC_SPACE::Order::acq_rel
#define SEQ_CST ATOMIC_SPACE::Order::seq_cst
