// Shares a kernel's tasks between its caller and the library's helper threads.
#pragma once

#include <cstdint>

// The caller included.
int num_threads();

void run_tasks(int64_t count, void (*run)(void* context, int64_t task, int thread), void* context);

// Calls `task(number, thread)` for each number below `count`. No result may depend on which thread that is.
template <class Task>
void in_parallel(int64_t count, Task task) {
  auto run = [](void* context, int64_t number, int thread) { (*static_cast<Task*>(context))(number, thread); };
  run_tasks(count, run, &task);
}

// Calls `task(row)` for each row, in tasks that are large enough to be worth handing over.
template <class Task>
void for_each_row(int64_t rows, int64_t elements_per_row, Task task) {
  int64_t per_task = 4096 / (elements_per_row + 1) + 1;
  in_parallel((rows + per_task - 1) / per_task, [&](int64_t number, int) {
    for (int64_t row = number * per_task; row < rows && row < (number + 1) * per_task; row++) task(row);
  });
}
