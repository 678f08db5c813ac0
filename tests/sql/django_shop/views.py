"""Each view runs what the test has put in `action`."""

from django.db import transaction
from django.http import JsonResponse
from django.urls import path

action = None


def blocking(request):
    return JsonResponse(action(), safe=False)


@transaction.non_atomic_requests(using="snapshot")
async def awaiting(request):
    return JsonResponse(await action(), safe=False)


urlpatterns = [path("blocking", blocking), path("awaiting", awaiting)]
