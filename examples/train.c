/* Minimizes the distance to a target with 8-bit Adam, on arrays that the program owns. */
#include <anybit.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status) {
  if (status == ANYBIT_OK) return;
  fprintf(stderr, "%s\n", anybit_last_error());
  exit(1);
}

int main(void) {
  const float target[3] = {1, -2, 3};
  const int64_t shape[1] = {3};
  float values[3] = {0};
  float slopes[3] = {0};
  anybit_tensor* param = NULL;
  anybit_tensor* grad = NULL;
  anybit_optimizer_state state;
  check(anybit_tensor_borrow(&param, ANYBIT_F32, shape, 1, values));
  check(anybit_tensor_borrow(&grad, ANYBIT_F32, shape, 1, slopes));
  check(anybit_optimizer_state_new(&state, ANYBIT_ADAM, param, 8));

  anybit_step_options options = anybit_default_step_options(ANYBIT_ADAM);
  options.lr = 0.1;
  for (options.step = 1; options.step <= 300; ++options.step) {
    for (int i = 0; i < 3; ++i) slopes[i] = 2 * (values[i] - target[i]);
    check(anybit_optimizer_step(NULL, &options, grad, param, &state));
  }
  printf("reached %.2f %.2f %.2f\n", values[0], values[1], values[2]);

  anybit_optimizer_state_free(&state);
  anybit_tensor_free(grad);
  anybit_tensor_free(param);
  return 0;
}
