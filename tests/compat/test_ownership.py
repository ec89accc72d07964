"""What compat/ownership.py relies on. A failure here names the part that a new torch has changed."""

import torch

from tightfit.engine.compat.ownership import base_of, is_held_by_cpp, owns_storage, storage_key


def test_a_storage_keeps_its_key_through_views_and_without_memory():
    tensor, other = torch.ones(4), torch.ones(4)
    key = storage_key(tensor[1:])
    tensor.untyped_storage().resize_(0)
    assert key == storage_key(tensor) != storage_key(other)


def test_a_view_of_a_view_names_the_first_tensor_and_holds_it():
    tensor = torch.ones(4)
    assert base_of(tensor) is tensor and not is_held_by_cpp(tensor)
    view = tensor[1:][1:]
    assert base_of(view) is tensor and is_held_by_cpp(tensor)


def test_a_tensor_inside_vmap_has_no_storage():
    seen = []
    torch.vmap(lambda row: seen.append(owns_storage(row)) or row)(torch.ones(2, 2))
    assert seen == [False] and owns_storage(torch.ones(2))
