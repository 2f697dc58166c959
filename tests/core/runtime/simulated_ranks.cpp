// Runs the scheduler alone on simulated ranks that take random routes:  simulated_ranks FIRST_SEED COUNT MOST_RANKS
//
// Each rank is a thread. A gradient is a count, so a lost or doubled one shows. A collective ends once all ranks
// have launched it, and ranks wait for it as they do on gloo. Prints one line for each job, and stops at a failure.
#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "schedule/scheduler.h"

using namespace dc;

static unsigned seed;

static void require(bool holds, const std::string& what) {
  if (holds) return;
  std::printf("seed %u FAILED: %s\n", seed, what.c_str());
  std::fflush(stdout);
  std::_Exit(1);
}

// Operations that all ranks must join in the same order. One thread runs at a time, and gives way when it waits.
struct Wire {
  struct Operation {
    std::string name;
    Integers values;
    int joined = 0;
    std::vector<std::condition_variable*> waiting;
  };
  std::deque<Operation> operations;
  std::vector<size_t> next;
};

struct World {
  int size, running;
  std::mutex mutex;
  Wire control, data;

  explicit World(int size) : size(size), running(size) { control.next = data.next = std::vector<size_t>(size); }

  size_t join(Wire& wire, int rank, const std::string& name, const Integers& values) {
    const size_t index = wire.next[rank]++;
    if (index == wire.operations.size()) wire.operations.push_back({name, values, 0, {}});
    Wire::Operation& operation = wire.operations[index];
    require(operation.name == name, "one rank launched " + operation.name + " where another launched " + name);
    for (size_t at = 0; at < values.size() && operation.joined > 0; ++at) {
      int64_t& value = operation.values[at];
      value = &wire == &control ? std::max(value, values[at]) : value + values[at];
    }
    if (++operation.joined < size) return index;
    running += operation.waiting.size();
    for (auto* waiter : operation.waiting) waiter->notify_one();
    return index;
  }

  Integers wait(Wire& wire, size_t index) {
    Wire::Operation& operation = wire.operations[index];
    if (operation.joined < size) {
      require(--running > 0, "deadlock at " + operation.name);
      std::condition_variable woken;
      operation.waiting.push_back(&woken);
      std::unique_lock lock(mutex, std::adopt_lock);
      woken.wait(lock, [&] { return operation.joined == size; });
      lock.release();
    }
    return operation.values;
  }
};

struct SimulatedChannel final : Channel {
  World& world;
  SimulatedChannel(World& world, int rank) : Channel(rank, world.size), world(world) {}
  size_t join(const Integers& values) {
    return world.join(world.control, rank, std::to_string(values.size()) + " integers", values);
  }
  Integers exchange(Integers values, const std::string&) override {
    return ++waits, world.wait(world.control, join(values));
  }
  void start_exchange(Integers values, const std::string&) override { join(values); }
};

struct Job {
  int ranks, models, buckets, micro_batches, steps = 12;
  bool gathers, replicated, debug, no_sync, resident;
  double odd;  // the chance that a rank takes a route of its own
  bool misses_a_backward;
};

// With replicas, a reduction only moves a rank's count, and the merge sums it.
struct SimulatedModel final : Executor {
  struct Counts {
    int64_t local = 0, unmerged = 0, reduced = 0;
    std::optional<size_t> gather, sum;
  };
  World& world;
  const Job& job;
  int rank;
  Scheduler scheduler;
  Phase now = Phase::kIdle;
  std::vector<Counts> own, served;

  SimulatedModel(World& world, const Job& job, const std::shared_ptr<Coordinator>& coordinator)
      : world(world),
        job(job),
        rank(coordinator->channel->rank),
        scheduler(coordinator, buckets(job), job.gathers, job.replicated, job.debug),
        own(job.buckets),
        served(job.buckets) {}

  static std::vector<Scheduler::Bucket> buckets(const Job& job) {
    std::vector<Scheduler::Bucket> result;
    for (int index = 0; index < job.buckets; ++index) result.push_back({"bucket " + std::to_string(index), 100});
    return result;
  }
  size_t launch(const char* kind, int bucket, int64_t value) {
    return world.join(world.data, rank, kind + std::to_string(bucket) + " of " + std::to_string(scheduler.id()),
                      {value});
  }
  void receive(Counts& counts) {
    if (counts.sum) counts.reduced += world.wait(world.data, *std::exchange(counts.sum, {}))[0];
  }

  Phase phase() const override { return now; }
  bool is_trainable(int) const override { return true; }
  bool has_unsent(int bucket) const override { return own[bucket].local > 0; }
  bool has_unmerged(int bucket) const override { return own[bucket].unmerged > 0; }
  void gather(int bucket) override { own[bucket].gather = launch("gather ", bucket, 0); }
  void release(int bucket, bool) override { world.wait(world.data, *std::exchange(own[bucket].gather, {})); }
  void reduce(int bucket, bool serving) override {
    Counts& counts = (serving ? served : own)[bucket];
    receive(counts);
    const size_t index = launch("reduce ", bucket, counts.local);
    job.replicated ? void(counts.unmerged += counts.local) : void(counts.sum = index);
    counts.local = 0;
    if (bucket % 3 == 2) world.wait(world.data, index);  // as when too many are in flight
  }
  void merge(int bucket, bool serving) override {
    Counts& counts = (serving ? served : own)[bucket];
    receive(counts);
    counts.sum = launch("merge ", bucket, std::exchange(counts.unmerged, 0));
  }
  void discard_served() override { served.assign(job.buckets, {}); }

  void read(int bucket) {
    if (!job.gathers) return;
    scheduler.acquire(bucket);
    require(own[bucket].gather.has_value(), "a bucket was read without a gather");
    world.wait(world.data, *own[bucket].gather);
    scheduler.release(bucket);
  }
  void begin_backward(const std::vector<int>& missing, bool merges) {
    now = Phase::kBackward;
    scheduler.begin_backward(missing, "", merges);
    for (int bucket = 0; bucket < job.buckets; ++bucket) {
      receive(served[bucket]);
      own[bucket].reduced += std::exchange(served[bucket].reduced, 0);
    }
  }
  void flush(const std::string& purpose, bool merges) {
    now = Phase::kFlushing;
    Message message;
    message.merges = merges;
    scheduler.flush(purpose, message);
    now = Phase::kIdle;
    for (Counts& counts : own) receive(counts);
  }
};

using Route = std::vector<std::pair<int, int>>;  // forward's uses, as model and bucket

// The same on whichever rank asks.
static Route route_of(const Job& job, int rank, int step, int micro_batch) {
  std::minstd_rand random(((seed * 67u + rank) * 131u + step) * 7919u + micro_batch + 1);
  random.discard(3);
  Route route;
  for (int use = 0; use < job.models * job.buckets; ++use)
    route.emplace_back(use / job.buckets, job.buckets - 1 - use % job.buckets);
  if (std::uniform_real_distribution<>()(random) >= job.odd) return route;
  if (random() % 2) std::shuffle(route.begin(), route.end(), random);
  for (int more = random() % 3; more > 0; --more)
    route.insert(route.begin() + random() % route.size(), Route::value_type(route[random() % route.size()]));
  for (int fewer = random() % 4; fewer > 0; --fewer) {
    const auto use = route.begin() + random() % route.size();
    const auto same_model = [&](const auto& other) { return other.first == use->first; };
    if (std::count_if(route.begin(), route.end(), same_model) > 1) route.erase(use);
  }
  return route;
}

struct Outcome {
  int64_t last_step_waits = 0, negotiations = 0;
  bool raised = false;
};

static void train(World& world, const Job& job, int rank, Outcome& outcome) {
  const auto coordinator = std::make_shared<Coordinator>(std::make_shared<SimulatedChannel>(world, rank));
  std::vector<std::shared_ptr<SimulatedModel>> models;
  for (int index = 0; index < job.models; ++index) {
    const auto& model = models.emplace_back(std::make_shared<SimulatedModel>(world, job, coordinator));
    model->scheduler.enrol(model);
    model->scheduler.set_memory_plan(100 * (seed % 4),
                                     job.resident ? std::vector{0, job.buckets - 1} : std::vector<int>());
  }
  std::minstd_rand random(seed * 1000 + rank + 1);
  const auto is_odd = [&] { return std::uniform_real_distribution<>()(random) < job.odd; };
  for (int step = 0; step < job.steps; ++step) {
    const int64_t waits = coordinator->channel->waits;
    std::map<Route::value_type, int64_t> expected;
    for (int micro_batch = 0; micro_batch < job.micro_batches; ++micro_batch) {
      for (int other = 0; other < job.ranks; ++other) {
        for (const auto& use : route_of(job, other, step, micro_batch)) ++expected[use];
      }
      if (job.misses_a_backward && step == job.steps - 1 && rank == job.ranks - 1 && micro_batch == 0) continue;
      const Route route = route_of(job, rank, step, micro_batch);
      for (const auto& [model, bucket] : route) {
        models[model]->read(bucket);
        if (job.resident && is_odd() && random() % 4 == 0) models[model]->scheduler.ask_for_leaner_plan(0);
      }
      if (job.gathers) models[0]->scheduler.settle();
      if (job.gathers && !job.misses_a_backward) {  // a collective of the user's
        world.wait(world.data, world.join(world.data, rank, "the loss", {0}));
      }
      // zero_grad() between forward and backward must not reach what other ranks have sent already.
      for (int index = 0; index < job.models * job.buckets && micro_batch == 0; ++index) {
        models[index / job.buckets]->own[index % job.buckets].reduced = 0;
      }
      const bool merges = !job.no_sync || micro_batch == job.micro_batches - 1;
      std::vector missing(job.models, std::vector<int>(job.buckets));
      for (const auto& [model, bucket] : route) ++missing[model][bucket];
      for (int& count : missing[0]) count -= count > 0 && is_odd();  // a gradient that nothing foresaw
      for (auto use = route.rbegin(); use != route.rend(); ++use) {
        SimulatedModel& model = *models[use->first];
        if (model.now == Phase::kIdle) model.begin_backward(missing[use->first], merges);
        model.read(use->second);
        ++model.own[use->second].local;
        if (missing[use->first][use->second]-- > 0) model.scheduler.delivered(use->second);
      }
      for (const auto& model : models) {
        model->scheduler.end_backward();
        model->flush("the end of a backward", merges);
        model->scheduler.drop_all();
      }
    }
    for (int index = 0; index < job.models; ++index) {
      models[index]->flush("clipping", true);
      models[index]->flush("a step", true);
      for (int bucket = 0; bucket < job.buckets; ++bucket) {
        require(models[index]->own[bucket].reduced == expected[{index, bucket}], "a gradient was lost or doubled");
        models[index]->scheduler.drop(bucket);
      }
      if (job.resident && job.odd > 0) models[index]->scheduler.set_memory_plan(200, {0, job.buckets - 1});
    }
    outcome.last_step_waits = coordinator->channel->waits - waits;
    if (is_odd()) models[0]->read(random() % job.buckets);  // on this rank alone
  }
  coordinator->meet("the end");
  outcome.negotiations = models[0]->scheduler.negotiations;
}

int main(int, char** arguments) {
  const unsigned first = std::atoi(arguments[1]), count = std::atoi(arguments[2]), most = std::atoi(arguments[3]);
  for (seed = first; seed < first + count; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
    const auto one_in = [&](int cases) { return random() % cases == 0; };
    Job job{one_in(25) ? static_cast<int>(most) : 1 + up_to(one_in(12) ? most - 1 : 4), up_to(2), up_to(6), up_to(3)};
    job.gathers = one_in(2), job.replicated = one_in(2), job.debug = one_in(8), job.no_sync = one_in(2),
    job.resident = one_in(3);
    job.odd = std::vector{0.0, 0.1 / job.ranks, 0.3 / job.ranks, 0.5}[random() % 4];
    job.misses_a_backward = one_in(6);

    World world(job.ranks);
    std::vector<Outcome> outcomes(job.ranks);
    std::vector<std::thread> threads;
    int finished = 0;
    for (int rank = 0; rank < job.ranks; ++rank) {
      threads.emplace_back([&, rank] {
        const std::lock_guard lock(world.mutex);
        try {
          train(world, job, rank, outcomes[rank]);
        } catch (const std::runtime_error& error) {
          outcomes[rank].raised = true;
          require(std::string(error.what()).find("different collective calls") != std::string::npos, error.what());
        }
        ++finished;
        require(--world.running > 0 || finished == job.ranks, "a rank ended while the others wait for it");
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (const Outcome& outcome : outcomes)
      require(outcome.raised == job.misses_a_backward, "a mismatch was missed, or made up");
    const auto& launched = world.data.next;
    require(std::count(launched.begin(), launched.end(), launched[0]) == job.ranks, "some rank left out a collective");
    const bool steady = job.odd == 0 && !job.debug && !job.misses_a_backward;
    std::printf(R"({"ranks": %d, "models": %d, "micro_batches": %d, "steady": %d, "waits": %ld, "negotiations": %ld, )"
                R"("settles": %d})"
                "\n",
                job.ranks, job.models, job.micro_batches, steady, outcomes[0].last_step_waits, outcomes[0].negotiations,
                job.gathers * job.micro_batches);
  }
}
