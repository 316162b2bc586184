! A plain MPI program, for each of Fortran's bindings. It prints what sums.c does.
program sums
#if defined(MPI_F08)
  use mpi_f08
#elif defined(MPI_MODULE)
  use mpi
#endif
  implicit none
#if defined(MPIF_H)
  include 'mpif.h'
#endif
#if defined(MPI_F08)
  type(MPI_Comm) :: part
  type(MPI_Request) :: requests(2)
#else
  integer :: part, requests(2)
#endif
  integer, parameter :: n = 10000
  integer :: rank, ranks, ierr, i, which, token
  logical :: done
  real, allocatable, asynchronous :: x(:), y(:)
  double precision, allocatable, asynchronous :: wide(:)
  complex :: pairs(n / 2)
  integer :: whole(n)

#if defined(MPI_MODULE)
  call MPI_Init_thread(MPI_THREAD_FUNNELED, which, ierr)
#else
  call MPI_Init(ierr)
#endif
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierr)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, ierr)
  allocate(x(n * ranks), y(n), wide(n))
  x = values(rank, 0, n * ranks)

  call MPI_Allreduce(x, y, n, MPI_REAL, MPI_SUM, MPI_COMM_WORLD, ierr)
  call report('taken real', y, 0)
  wide = x(:n)
  call MPI_Allreduce(MPI_IN_PLACE, wide, n, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, ierr)
  call report('taken double precision in place', real(wide), 0)
  pairs = transfer(x(:n), pairs)
  call MPI_Allreduce(MPI_IN_PLACE, pairs, n / 2, MPI_COMPLEX, MPI_SUM, MPI_COMM_WORLD, ierr)
  call report('taken complex', transfer(pairs, y), 0)
  whole = nint(x(:n))
  call MPI_Allreduce(MPI_IN_PLACE, whole, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, ierr)
  call report('passed integer', real(whole), 0)
  call MPI_Allreduce(x, y, 100, MPI_REAL, MPI_SUM, MPI_COMM_WORLD, ierr)
  call report('passed small', y(:100), 0)
  call MPI_Reduce(x, y, n, MPI_REAL4, MPI_SUM, 0, MPI_COMM_WORLD, ierr)
  call report('taken reduce', y(:merge(n, 0, rank == 0)), 0)
  call MPI_Reduce_scatter_block(x, y, n, MPI_REAL, MPI_SUM, MPI_COMM_WORLD, ierr)
  call report('taken reduce_scatter_block', y, rank * n)

  call MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, part, ierr)
  call start()
  call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, ierr)
  call report('taken double, waitall', real(wide), 0)
  call start()
  call MPI_Waitany(2, requests, which, MPI_STATUS_IGNORE, ierr)
  call MPI_Waitany(2, requests, which, MPI_STATUS_IGNORE, ierr)
  call report('taken double, waitany', real(wide), 0)
  call start()
  done = .false.
  do while (.not. done)
    call MPI_Test(requests(1), done, MPI_STATUS_IGNORE, ierr)
  end do
  call MPI_Wait(requests(2), MPI_STATUS_IGNORE, ierr)
  call report('taken double, test', real(wide), 0)
  call MPI_Comm_free(part, ierr)
  call MPI_Finalize(ierr)

contains

  subroutine start()
    wide = x(:n)
    call MPI_Iallreduce(MPI_IN_PLACE, wide, n, MPI_REAL8, MPI_SUM, part, requests(1), ierr)
    call MPI_Ibcast(token, 1, MPI_INTEGER, 0, MPI_COMM_WORLD, requests(2), ierr)
  end subroutine

  function values(of_rank, first, count)
    integer, intent(in) :: of_rank, first, count
    real :: values(count)
    values = [(mod(i * 7919 + of_rank * 104729, 2001) - 1000, i = first, first + count - 1)]
  end function

  subroutine report(name, result, first)
    character(*), intent(in) :: name
    real, intent(in) :: result(:)
    integer, intent(in) :: first
    real :: difference(size(result)), error(1)
    integer :: other
    difference = result
    do other = 0, ranks - 1
      difference = difference - values(other, first, size(result))
    end do
    error = max(0.0, maxval(abs(difference))) / (1000 * ranks)
    call MPI_Allreduce(MPI_IN_PLACE, error, 1, MPI_REAL, MPI_MAX, MPI_COMM_WORLD, ierr)
    if (rank == 0) print '(a, ": ", es12.5)', name, error
  end subroutine

end program
