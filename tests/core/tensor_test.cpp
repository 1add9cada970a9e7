#include "testing.hpp"

namespace anybit {
namespace {

TEST(Tensor, ViewsShareElementsAndClonesDoNot) {
  const Tensor whole = floats({1, 2, 3, 4, 5, 6}, {3, 2});
  const Tensor copy = whole.clone();
  whole.slice(1, 2).reshape({4}).data<float>()[0] = 9;
  EXPECT_THAT(whole.to_vector<float>(), ElementsAre(1, 2, 9, 4, 5, 6));
  EXPECT_THAT(copy.to_vector<float>(), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(whole.owner(), "cpu");
}

TEST(Tensor, BorrowsWithoutCopyingAndReleasesTheOwnerLast) {
  auto storage = std::make_shared<std::array<float, 2>>();
  const std::weak_ptr<void> watch = storage;
  Tensor view = Tensor::borrow(storage->data(), {DType::f32, {2}}, storage).slice(1, 1);
  EXPECT_EQ(view.data<float>(), storage->data() + 1);
  storage.reset();
  EXPECT_FALSE(watch.expired());
  view = {};
  EXPECT_TRUE(watch.expired());
}

TEST(Tensor, RefusesWhatCannotBe) {
  const Tensor x = floats({1, 2});
  EXPECT_THAT([] { return Shape({2, -1}); }, fails_with<InvalidArgument>("negative"));
  EXPECT_THAT([] { return Shape({1LL << 40, 0, 1LL << 40}); }, fails_with<InvalidArgument>("2^56"));
  EXPECT_THAT([] { return Shape({1, 1, 1, 1, 1, 1, 1, 1, 1}); },
              fails_with<InvalidArgument>("at most 8"));
  EXPECT_THAT([] { floats({1, 2}, {3}); }, fails_with<InvalidArgument>("needs 12"));
  EXPECT_THAT([&] { x.reshape({3}); }, fails_with<InvalidArgument>("reshape"));
  EXPECT_THAT([&] { x.slice(1, 2); }, fails_with<InvalidArgument>("slice"));
  EXPECT_THAT([&] { x.data<std::int32_t>(); },
              fails_with<InvalidArgument>("i32 elements of f32[2]"));
  EXPECT_THAT([&] { Tensor::borrow(x.raw() + 1, x.type()); },
              fails_with<InvalidArgument>("aligned"));
}

TEST(Tensor, AnUndefinedOneHasNoElements) {
  EXPECT_THAT([] { Tensor().to_vector<float>(); }, fails_with<InvalidArgument>("not defined"));
}

}  // namespace
}  // namespace anybit
